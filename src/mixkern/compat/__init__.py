"""Other libraries' signatures, over mixkern's operations."""
