graft_library(graft_tune_commands SOURCES commands.cpp torchrun.cpp PUBLIC graft_torchtune_text)

add_executable(tune main.cpp run.cpp spelling.cpp)
set_target_properties(tune PROPERTIES UNITY_BUILD ${GRAFT_UNITY})
target_link_libraries(tune PRIVATE graft_cli graft_torchtune graft_tune_commands)
