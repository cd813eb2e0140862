# Puts into the wheel's dist-info/licenses the licence texts of the other projects' code that the wheel carries.
set(license_folder ${SKBUILD_METADATA_DIR}/licenses)

# nanobind is compiled in. It comes from pip, so its text is in its own dist-info.
cmake_path(GET NB_DIR PARENT_PATH site_packages)
file(GLOB nanobind_license ${site_packages}/nanobind-*.dist-info/licenses/LICENSE
                           ${site_packages}/nanobind-*.dist-info/LICENSE)
# nanobind contains robin-map, whose text is only in the comment that opens each of its headers.
file(READ ${NB_DIR}/ext/robin_map/include/tsl/robin_map.h header)
string(FIND "${header}" "*/" comment_end)
string(SUBSTRING "${header}" 0 ${comment_end} robin_map_license)
if(NOT nanobind_license OR NOT robin_map_license MATCHES "Permission is hereby granted")
  message(FATAL_ERROR "The licence texts of nanobind and robin-map were not found in ${site_packages}.")
endif()
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/robin-map/LICENSE "${robin_map_license}*/\n")
install(FILES ${nanobind_license} DESTINATION ${license_folder}/nanobind)
install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/robin-map DESTINATION ${license_folder})

# auditwheel later bundles the libraries that the module loads, except for a few that every system has.
if(GRAFT_CONDA)
  install(CODE "set(environment \"${environment}\")
                set(CMAKE_OBJDUMP \"${CMAKE_OBJDUMP}\")
                include(\"${root}/cmake/RuntimeLibraries.cmake\")
                graft_runtime_libraries(bundled_libraries MODULES \"$<TARGET_FILE:_jobs>\")
                set(shipped_targets _jobs)
                set(ninja \"${CMAKE_MAKE_PROGRAM}\")
                set(build_folder \"${PROJECT_BINARY_DIR}\")
                set(license_folder \"${license_folder}\")
                include(\"${root}/cmake/InstallLicenses.cmake\")")
endif()
