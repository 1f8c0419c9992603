set(board "${CMAKE_CURRENT_LIST_DIR}")
target_sources(firmware PRIVATE "${board}/startup.c" "${board}/stream.c")
target_link_options(firmware PRIVATE -nostartfiles "-L${board}" "-T${board}/link.ld")
set_target_properties(firmware PROPERTIES LINK_DEPENDS "${board}/link.ld;${board}/memory.ld")
