graft_test(hub_test SOURCES hub_test.cpp LIBRARIES graft_hub rapidcheck)
graft_test_program(hub_probe SOURCES probe.cpp LIBRARIES graft_data)
