"""The one template of the HTML reports. A page needs no other file and no script, and its text stays text."""
