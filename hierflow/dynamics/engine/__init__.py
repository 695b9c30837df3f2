"""The one loop over steps, which every kind of training and every theory of it runs on."""
