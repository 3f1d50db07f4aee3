module snapsync

go 1.19
