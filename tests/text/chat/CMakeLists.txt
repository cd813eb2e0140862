graft_test_program(chat_probe SOURCES probe.cpp LIBRARIES graft_chat)
graft_test_program(reply_probe SOURCES reply_probe.cpp LIBRARIES graft_grammar)
graft_test(chat_test SOURCES chat_template_test.cpp LIBRARIES graft_chat)
graft_test_program(text_files_probe SOURCES text_files_probe.cpp LIBRARIES graft_chat)
