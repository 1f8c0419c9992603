"""From a wrong or slow result to the pass, op and line at fault."""
