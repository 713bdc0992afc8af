# glmnet's side of path_peers.py, with the same arguments and files.
suppressMessages(library(glmnet))
arguments <- commandArgs(trailingOnly = TRUE)
doubles <- function(name) readBin(file.path(arguments[3], name), "double", file.size(file.path(arguments[3], name)) / 8)
data <- matrix(doubles("study"), as.integer(arguments[4]))
X <- data[, -(1:2)]
alphas <- doubles("alphas")
family <- c(cox = "cox", logistic = "binomial", linear = "gaussian")[[arguments[2]]]
y <- if (family == "cox") survival::Surv(data[, 1], data[, 2]) else data[, 1]
invisible(glmnet(X[, 1:2], y, family))  # the first call loads methods
seconds <- numeric(0)
while (length(seconds) < as.integer(arguments[6]) && sum(seconds) < 1) {
  start <- Sys.time()
  fit <- glmnet(X, y, family, lambda = alphas, thresh = as.numeric(arguments[5]), maxit = 1e8)
  seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
}
writeBin(c(as.matrix(fit$beta)), file.path(arguments[3], "coefs"))
cat(median(seconds))
