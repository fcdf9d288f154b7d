"""Where a route's router and candidates live: on Ray, or in this process."""
