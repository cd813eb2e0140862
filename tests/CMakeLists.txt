if(GRAFT_GOOGLETEST_SOURCE) # For a cross build, which has no GoogleTest built for its processor.
  add_subdirectory(${GRAFT_GOOGLETEST_SOURCE} googletest EXCLUDE_FROM_ALL SYSTEM)
  foreach(library gtest gtest_main gmock)
    target_compile_options(${library} PRIVATE -O0)
  endforeach()
else()
  find_package(GTest REQUIRED)
endif()

add_custom_target(graft_tests)

# graft_test_program(NAME SOURCES files... LIBRARIES targets...): a program in build/tests/bin.
function(graft_test_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} EXCLUDE_FROM_ALL ${ARG_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES})
  target_compile_options(${name} PRIVATE -O0) # Tests spend their time in the libraries.
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ${GRAFT_UNITY})
  add_dependencies(graft_tests ${name})
endfunction()

# The same, with GoogleTest's main, run by ctest.
function(graft_test name)
  graft_test_program(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

if(NOT GRAFT_CORE_ONLY)
  add_subdirectory(kernels)
endif()
if(GRAFT_KERNELS_ONLY)
  return()
endif()

graft_test(core_test SOURCES base/arena_test.cpp formats/path_pattern_test.cpp formats/safetensors_test.cpp
                             formats/weights_file_test.cpp infer/scheduler_test.cpp model/mixed_adapters_test.cpp
                             model/toy_mixer_test.cpp train/grpo_test.cpp train/toy_objective_test.cpp
                             train/training_test.cpp
           LIBRARIES graft_core)

add_subdirectory(cuda)
add_subdirectory(parallel)
add_subdirectory(train)

if(NOT GRAFT_CORE_ONLY)
  graft_test(cpu_backend_test SOURCES ops/mixers_test.cpp ops/products_test.cpp ops/rowwise_test.cpp
             LIBRARIES graft_cpu_ops)
  graft_test_program(model_probe SOURCES cli/model_probe.cpp LIBRARIES graft_cli)
  graft_test_program(tune_probe SOURCES cli/tune_probe.cpp LIBRARIES graft_tune_commands)
  find_package(rapidcheck REQUIRED)
  add_subdirectory(text/tokenizer)
  add_subdirectory(text/chat)
  graft_test(net_test SOURCES net/net_test.cpp LIBRARIES graft_base64 graft_net)
  add_subdirectory(hub)
  add_subdirectory(data)
  add_subdirectory(fuzz)
  graft_test(rewards_test SOURCES workflows/rewards_test.cpp LIBRARIES graft_workflows)
  graft_test(jobs_test SOURCES jobs/jobs_test.cpp LIBRARIES graft_jobs)
endif()
