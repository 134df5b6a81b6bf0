"""`policyloop test`: the files of cases, playing a case, and the suite."""
