file(READ wandb_relay.py RELAY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS wandb_relay.py)
file(CONFIGURE OUTPUT wandb_relay.inc CONTENT "R\"relay(@RELAY@)relay\"\n" @ONLY)

graft_library(graft_tracking
  SOURCES mlflow.cpp tracker.cpp wandb.cpp
  PUBLIC graft_report
  PRIVATE graft_net)
target_include_directories(graft_tracking PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(graft_tracking PRIVATE $<$<CONFIG:Release>:-O1>)
