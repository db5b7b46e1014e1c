"""The expert layer: route each token, dispatch it to its experts, run their MLPs, and combine the results."""
