add_executable(demo_orders EXCLUDE_FROM_ALL orders.cpp)
target_link_libraries(demo_orders PRIVATE graft_base)

add_executable(demo_tiny_model EXCLUDE_FROM_ALL tiny_model.cpp)
target_link_libraries(demo_tiny_model PRIVATE graft_core)

foreach(program demo_orders demo_tiny_model)
  target_compile_options(${program} PRIVATE -O0)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endforeach()
add_custom_target(graft_demo DEPENDS graft demo_orders demo_tiny_model)
