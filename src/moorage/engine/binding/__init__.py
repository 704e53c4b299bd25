"""From chosen nodes to bound pods, and the other writes that a decision leads to."""
