graft_test_program(chat_probe SOURCES probe.cpp LIBRARIES graft_chat)
