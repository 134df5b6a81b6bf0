"""`policyloop replay`. A reader turns a record into events, and the player feeds them to a session."""
