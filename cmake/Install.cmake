# `cmake --install` makes a tree that runs without the build environment: the programs in bin/, every library of that
# environment that they load in lib/graft/, and those libraries' licences in share/licenses/graft/. The conda package
# is the component `programs`, which lacks the libraries and has only the licences of code that is compiled in.
foreach(program graft tune)
  if(TARGET ${program})
    install(PROGRAMS $<TARGET_FILE:${program}> TYPE BIN COMPONENT programs)
    # RPATH, unlike RUNPATH, comes before LD_LIBRARY_PATH, where another LibTorch or Arrow may be.
    target_link_options(${program} PRIVATE LINKER:--disable-new-dtags)
    list(APPEND programs $<TARGET_FILE:${program}>)
    list(APPEND program_targets ${program})
  endif()
endforeach()
install(FILES ${CMAKE_CURRENT_LIST_DIR}/completion.bash DESTINATION share/bash-completion/completions RENAME graft
        COMPONENT programs)

get_target_property(torch_library torch_cpu LOCATION)
cmake_path(GET torch_library PARENT_PATH environment_libraries)
cmake_path(GET environment_libraries PARENT_PATH environment)
install(CODE "set(programs \"${programs}\")
              set(shipped_targets \"${program_targets}\")
              set(environment \"${environment}\")
              set(ninja \"${CMAKE_MAKE_PROGRAM}\")
              set(build_folder \"${PROJECT_BINARY_DIR}\")
              set(license_folder \"\${CMAKE_INSTALL_PREFIX}/share/licenses/graft\")
              set(CMAKE_OBJDUMP \"${CMAKE_OBJDUMP}\")"
        ALL_COMPONENTS)
install(SCRIPT ${CMAKE_CURRENT_LIST_DIR}/InstallLibraries.cmake)
install(SCRIPT ${CMAKE_CURRENT_LIST_DIR}/InstallLicenses.cmake COMPONENT programs)
