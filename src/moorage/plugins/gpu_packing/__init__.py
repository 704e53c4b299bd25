"""GPUs card by card: shares of a card, and placing pods so that little is left unusable."""
