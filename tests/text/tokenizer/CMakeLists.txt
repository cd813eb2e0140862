find_package(Threads REQUIRED)

graft_test(tokenizer_test SOURCES tokenizer_test.cpp tokenizer_model_test.cpp
           LIBRARIES graft_tokenizer Threads::Threads)
graft_test_program(tokenizer_probe SOURCES probe.cpp LIBRARIES graft_tokenizer)
