module example

go 1.19

require snapsync v0.1.0

replace snapsync => ../
