"""The admission webhook: it sends pods to the scheduler, and vouches for who submitted them."""
