graft_test(data_test SOURCES reading_test.cpp shapes_test.cpp LIBRARIES graft_data)
