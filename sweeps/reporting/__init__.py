"""`report.html`, advice and importances, all made from the results folder."""
