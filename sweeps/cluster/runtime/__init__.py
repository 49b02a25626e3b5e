"""Starting an embedded Ray, or joining a running one."""
