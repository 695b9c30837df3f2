"""One short file per study, written only against public names. Copy one to start your own."""
