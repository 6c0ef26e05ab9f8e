"""The checks that the option `verify` adds to each site and to each graph."""
