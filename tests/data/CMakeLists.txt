graft_test(data_test SOURCES bad_rows_test.cpp columns_test.cpp csv_test.cpp misreading_test.cpp reading_test.cpp
                             shapes_test.cpp token_cache_test.cpp
  LIBRARIES graft_data)
graft_test(sources_test SOURCES sources_test.cpp LIBRARIES graft_data)
graft_test(corpus_test SOURCES corpus_test.cpp LIBRARIES graft_corpus)
graft_test_program(corpus_probe SOURCES corpus_probe.cpp LIBRARIES graft_corpus)
graft_test_program(rows_probe SOURCES rows_probe.cpp LIBRARIES graft_data)
