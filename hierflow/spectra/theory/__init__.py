"""The spectrum as the dimension grows: the bulk, its outliers, and where they detach."""
