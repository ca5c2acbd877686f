"""A robust round: a query and its verdict, the rule's selection, and then the weighted sums."""
