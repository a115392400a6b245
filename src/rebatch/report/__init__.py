"""Present a summary. Nothing here opens a model."""

REPORT_FILES = ("report.html", "summary.json", "summary.csv", "junit.xml")
