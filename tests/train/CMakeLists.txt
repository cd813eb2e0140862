if(CMAKE_BUILD_TYPE STREQUAL "None") # As in ../cuda.
  return()
endif()

# The two programs share one unit, since most of its compile time is LibTorch's headers.
add_library(device_checks OBJECT EXCLUDE_FROM_ALL device_test.cpp engine_jobs.cpp gpu_memory_plan_test.cpp profile.cpp
            ../support/meta_device.cpp)
target_include_directories(device_checks PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(device_checks PUBLIC graft_cuda graft_execute graft_cuda_emulation GTest::gmock)
target_compile_options(device_checks PRIVATE -O0)
set_target_properties(device_checks PROPERTIES UNITY_BUILD ${GRAFT_UNITY})

graft_test(device_test LIBRARIES device_checks)
graft_test_program(engine_run SOURCES engine_run.cpp LIBRARIES device_checks)
