"""int8 and fp8: measuring ranges on real data, writing Q/DQ nodes, and finding out what a graph computes in 8 bits."""
