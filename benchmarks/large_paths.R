# glmnet's side of large_paths.py. The arguments are a job (path, tuned or fold) and a directory of raw arrays.
# It writes `alphas` and `coefs` there, and prints the CPU seconds.
suppressMessages(library(glmnet))
arguments <- commandArgs(trailingOnly = TRUE)
job <- arguments[1]
setwd(arguments[2])
read_doubles <- function(name) readBin(name, "double", file.size(name) / 8)
read_integers <- function(name) readBin(name, "integer", file.size(name) / 4)
outcome <- matrix(read_doubles("outcome"), ncol = 2)
y <- survival::Surv(outcome[, 1], outcome[, 2])
X <- if (file.exists("indptr")) {
  pointers <- read_integers("indptr")
  new("dgCMatrix", i = read_integers("indices"), p = pointers, x = read_doubles("data"),
      Dim = c(nrow(y), length(pointers) - 1L))
} else {
  matrix(read_doubles("data"), nrow(y))
}
fit_path <- function(X, y, ...) glmnet(X, y, "cox", cox.ties = "breslow", ...)
invisible(fit_path(X[, 1:2], y, nlambda = 2))  # the first call loads methods
set.seed(1)
if (job == "fold") {
  rows <- sample(nrow(X), 0.9 * nrow(X))
  X <- X[rows, ]
  y <- y[rows]
}
seconds <- system.time(fit <- switch(job,
  path = fit_path(X, y, nlambda = as.integer(arguments[3])),
  fold = fit_path(X, y),
  tuned = cv.glmnet(X, y, family = "cox", cox.ties = "breslow")
))
writeBin(if (job == "tuned") fit$lambda.min else fit$lambda, "alphas")
writeBin(c(as.matrix(if (job == "tuned") coef(fit, s = "lambda.min") else fit$beta)), "coefs")
cat(seconds[["user.self"]] + seconds[["sys.self"]])
