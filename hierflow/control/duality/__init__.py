"""Fields, their projection on the gates' tangent, and verdicts."""
