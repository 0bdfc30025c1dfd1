-- The start of `rare`, which script.rs makes of this folder.
local exports = {}
local floor, min, max = math.floor, math.min, math.max

