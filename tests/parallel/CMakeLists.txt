graft_test(launch_test SOURCES launch_test.cpp LIBRARIES graft_parallel)
graft_test_program(ranks_probe SOURCES probe.cpp LIBRARIES graft_parallel)
