"""The shipped algorithms. Each file stands alone; `scanrl copy` hands you one to edit."""
