"""Migration of files that the first release wrote, so that the output manifest covers them."""
