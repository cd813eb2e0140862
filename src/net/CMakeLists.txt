find_package(CURL 7.87 REQUIRED GLOBAL)
find_package(OpenSSL REQUIRED GLOBAL)

graft_library(graft_net SOURCES http_client.cpp url.cpp PUBLIC graft_base PRIVATE CURL::libcurl)

# This is a library of its own so that the tokenizer can use it without linking libcurl.
graft_library(graft_base64 SOURCES base64.cpp PRIVATE OpenSSL::Crypto)
