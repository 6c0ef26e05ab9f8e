"""The direct functions, which call the ops from eager code."""
