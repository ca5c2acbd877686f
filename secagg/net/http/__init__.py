"""The HTTP layer for the aggregator and the sites: authentication, TLS, the client and serving."""
