"""What forwarding stores: forwards and their progress at a site; origins, cursors and purges at a centre."""
