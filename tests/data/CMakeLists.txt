graft_test(data_test SOURCES bad_rows_test.cpp csv_test.cpp reading_test.cpp shapes_test.cpp token_cache_test.cpp
  SOURCES misreading_test.cpp
  LIBRARIES graft_data)
graft_test(corpus_test SOURCES corpus_test.cpp LIBRARIES graft_corpus)
graft_test_program(corpus_probe SOURCES corpus_probe.cpp LIBRARIES graft_corpus)
