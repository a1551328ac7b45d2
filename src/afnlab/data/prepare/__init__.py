"""The one pass that turns a data set into encoded splits in the cache."""
