"""What every package shares: result types, input checks, chunking, sharding and files."""
