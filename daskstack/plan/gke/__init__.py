"""GKE's machines, pools and prices, and Google's own objects."""
