"""The mean loss of a linear model under a linear optimizer, from second moments."""
