# graft_fuzzer(NAME LIBRARIES targets... [FILES sources under src/...]): the program fuzz_NAME, for scripts/fuzz.sh.
# FILES stand in for a library that is slow to compile and of which the target needs little.
function(graft_fuzzer name)
  cmake_parse_arguments(ARG "" "" "FILES;LIBRARIES" ${ARGN})
  list(TRANSFORM ARG_FILES PREPEND ${PROJECT_SOURCE_DIR}/src/)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL fuzzer.cpp ${name}.cpp ${ARG_FILES})
  set_target_properties(fuzz_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_definitions(fuzz_${name} PRIVATE GRAFT_FUZZ_TARGET=${name})
  target_link_libraries(fuzz_${name} PRIVATE graft_fuzz_target ${ARG_LIBRARIES})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer LINKER:--gc-sections,--wrap=mmap,--wrap=munmap)
endfunction()

if(GRAFT_FUZZ)
  graft_library(graft_fuzz_target SOURCES target.cpp PUBLIC graft_base)
  target_include_directories(graft_fuzz_target PUBLIC ..)
  graft_fuzzer(corpus LIBRARIES graft_corpus)
  graft_fuzzer(csv LIBRARIES graft_data)
  graft_fuzzer(gguf LIBRARIES graft_import graft_gguf graft_tokenizer)
  graft_fuzzer(jinja LIBRARIES graft_chat)
  set(config_readers built_in.cpp config.cpp losses.cpp recipe.cpp unused_keys.cpp yaml.cpp)
  list(TRANSFORM config_readers PREPEND frontends/torchtune/config/)
  graft_fuzzer(overrides FILES ${config_readers} options/suggestion.cpp data/shapes/ignored_columns.cpp
               LIBRARIES graft_tokenizer yaml-cpp::yaml-cpp)
  set(weights_readers formats/model_weights.cpp formats/pickle.cpp formats/safetensors.cpp formats/torch_load.cpp
                      formats/weights_file.cpp formats/zip_directory.cpp)
  graft_fuzzer(pickle FILES ${weights_readers} LIBRARIES torch)
  set(request_readers body.cpp constraints.cpp prompt_length.cpp prompts.cpp query.cpp reply_format.cpp)
  list(TRANSFORM request_readers PREPEND server/api/)
  graft_fuzzer(requests FILES ${request_readers} server/stop_strings.cpp server/text.cpp
               LIBRARIES graft_data graft_grammar)
  graft_fuzzer(safetensors LIBRARIES graft_core)
  graft_fuzzer(schema LIBRARIES graft_grammar)
  graft_fuzzer(tokenizer LIBRARIES graft_tokenizer)
else()
  graft_test(replay_test SOURCES replay_test.cpp target.cpp corpus.cpp csv.cpp gguf.cpp jinja.cpp overrides.cpp
                                 pickle.cpp requests.cpp safetensors.cpp schema.cpp tokenizer.cpp
             LIBRARIES graft_server graft_core graft_corpus graft_import graft_gguf graft_torchtune_text)
  set_target_properties(replay_test PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
  # Nothing builds it here. It lists the entry points for clang-tidy.
  add_library(fuzzer_entry OBJECT EXCLUDE_FROM_ALL fuzzer.cpp)
  target_include_directories(fuzzer_entry PRIVATE ..)
  target_compile_definitions(fuzzer_entry PRIVATE GRAFT_FUZZ_TARGET=jinja)
  target_link_libraries(fuzzer_entry PRIVATE graft_base)
endif()
