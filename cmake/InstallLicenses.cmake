# Installs the licence texts of the conda packages whose code a distribution carries, and fails if one has no text.
# The packages are found from what was really compiled and bundled, so there is no list to keep up to date.
#
# This is an install script. Its inputs are these variables:
#   environment          the conda environment, in whose licenses/ folder scripts/environment.sh keeps the texts
#   ninja, build_folder  Ninja, and the build whose records it reads
#   shipped_targets      the programs or modules; their headers and static libraries count as carried
#   bundled_libraries    the shared libraries that are shipped with them, if any
#   license_folder       where to write PACKAGE/... for each package, and packages.txt
cmake_policy(VERSION 3.25...4.0)

function(run_ninja_tool result)
  execute_process(COMMAND ${ninja} -t ${ARGN} WORKING_DIRECTORY ${build_folder} OUTPUT_VARIABLE output
                  COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${output}" PARENT_SCOPE)
endfunction()

# Lists every header that the targets' objects include, and every static library that the targets link.
function(list_compiled_files result)
  run_ninja_tool(inputs inputs ${shipped_targets})
  string(REGEX MATCHALL "[^'\n]+" inputs "${inputs}") # Ninja quotes a path that has a space.
  set(objects ${inputs})
  list(FILTER objects INCLUDE REGEX "\\.o$")
  list(FILTER inputs INCLUDE REGEX "\\.a$")

  run_ninja_tool(report deps ${objects})
  if(NOT objects OR report MATCHES ": deps not found")
    message(FATAL_ERROR "Ninja has no record of the headers of ${shipped_targets}. Build them before installing.")
  endif()
  string(REGEX MATCHALL "\n    [^\n]+" headers "${report}")
  list(REMOVE_DUPLICATES headers)
  list(TRANSFORM headers STRIP)
  set(${result} ${headers} ${inputs} PARENT_SCOPE)
endfunction()

# Lists the files that the distribution takes from the environment, as paths inside it.
function(list_carried_files result)
  file(REAL_PATH ${environment} root)
  list_compiled_files(compiled_files)
  set(carried "")
  foreach(file IN LISTS compiled_files bundled_libraries)
    # Links are followed, because the link libgomp.so.1 belongs to one package and its target to another.
    file(REAL_PATH ${file} real BASE_DIRECTORY ${build_folder})
    cmake_path(IS_PREFIX root ${real} is_in_environment)
    if(is_in_environment)
      cmake_path(RELATIVE_PATH real BASE_DIRECTORY ${root})
      list(APPEND carried ${real})
    elseif(file IN_LIST bundled_libraries)
      message(FATAL_ERROR "${file} would be bundled, but is not from ${environment}, so its licence is unknown.")
    endif()
  endforeach()
  set(${result} ${carried} PARENT_SCOPE)
endfunction()

# Lists the files and folders that hold the licence of the package that conda describes in `record`.
function(list_license_texts result record license)
  cmake_path(GET record STEM LAST_ONLY package)
  file(GLOB texts ${environment}/licenses/${package}/*)
  if(NOT texts AND license STREQUAL "GPL-3.0-only WITH GCC-exception-3.1")
    # GCC's packages install only the exception. The linker's package has the GPL that it modifies.
    file(GLOB exception ${environment}/share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION)
    file(GLOB gpl ${environment}/licenses/ld_impl_*/COPYING3)
    if(exception AND gpl)
      set(texts ${exception} ${gpl})
    endif()
  endif()
  set(${result} ${texts} PARENT_SCOPE)
endfunction()

function(install_licenses)
  list_carried_files(carried_files)
  foreach(file IN LISTS carried_files)
    set(owner_of_${file} "")
  endforeach()

  set(index "")
  file(GLOB records ${environment}/conda-meta/*.json)
  foreach(record IN LISTS records)
    file(READ ${record} json)
    string(JSON name GET "${json}" name)
    string(JSON files GET "${json}" files)
    string(REGEX MATCHALL "[^][\";\n]+" files "${files}") # This also matches the commas, which name no file.
    set(is_carried FALSE)
    foreach(file IN LISTS files)
      if(DEFINED owner_of_${file})
        set(owner_of_${file} ${name})
        set(is_carried TRUE)
      endif()
    endforeach()
    if(NOT is_carried)
      continue()
    endif()

    string(JSON version GET "${json}" version)
    string(JSON license GET "${json}" license)
    list_license_texts(texts ${record} "${license}")
    if(NOT texts)
      message(FATAL_ERROR "No licence text was found for ${name} ${version}, whose code would be shipped. "
                          "Delete ${environment} and build again, or choose a build of ${name} that has the text.")
    endif()
    file(INSTALL ${texts} DESTINATION ${license_folder}/${name} MESSAGE_NEVER)
    string(APPEND index "${name} ${version}: ${license}\n")
  endforeach()

  foreach(file IN LISTS carried_files)
    if(NOT owner_of_${file})
      message(FATAL_ERROR "${environment}/${file} would be shipped, but is in no package, so its licence is unknown.")
    endif()
  endforeach()
  file(WRITE $ENV{DESTDIR}${license_folder}/packages.txt "${index}")
endfunction()

install_licenses()
