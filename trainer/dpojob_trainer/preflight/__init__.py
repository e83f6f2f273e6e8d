"""What `dpojob check` runs in each pod. The ranks measure and print, and the command line judges the results."""
