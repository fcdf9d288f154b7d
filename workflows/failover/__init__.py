"""Failover between candidates: what an error permits, who is healthy and who is tried next."""
