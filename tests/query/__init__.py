"""Query operators against plain models, on a real store in this process and on a simulated reader."""
