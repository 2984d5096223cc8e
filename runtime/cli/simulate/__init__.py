"""`pagejax simulate`: its flags, its workload files, its report and its plot."""
